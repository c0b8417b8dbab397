from nnrmt.studies.findings import disagreements as disagreements
