"""Brain vessel and glioma segmentation for MONAI Label. Research software, not a medical device."""

__version__ = "0.6.0"
