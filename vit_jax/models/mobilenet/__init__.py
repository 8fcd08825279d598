"""MobileNetV4. Start reading at model.py."""
