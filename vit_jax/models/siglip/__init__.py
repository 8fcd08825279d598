"""SigLIP, which maps images and texts into one space. Start reading at model.py."""
