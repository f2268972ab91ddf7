"""What users store: launch profiles and descriptions of machines."""
