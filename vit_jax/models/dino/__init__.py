"""DINOv2 with registers, and DINOv3. Start reading at model.py."""
