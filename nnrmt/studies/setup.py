from nnrmt.studies.study import Setup as Setup
