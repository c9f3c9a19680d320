"""Reading DICOS files, which have DICOM's encoding. pydicom is imported only when such a file is met."""
