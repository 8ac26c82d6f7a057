"""The adapters to MONAI Label's interfaces."""
