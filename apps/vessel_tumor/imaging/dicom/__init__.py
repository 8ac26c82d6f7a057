"""DICOM: sorting files into series, telling their sequences, and segmentation objects."""
