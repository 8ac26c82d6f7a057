"""The MONAI Label shell: the only importer of monailabel and FastAPI."""
