"""Looking after the data: checks, backups, deleting a patient, exports, moving a model."""
