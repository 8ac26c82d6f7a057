"""A DICOMweb archive as studies."""
