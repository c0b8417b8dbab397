from nnrmt.studies.findings import COLUMNS as COLUMNS
from nnrmt.studies.findings import KEYS as KEYS
from nnrmt.studies.findings import VALUES as VALUES
from nnrmt.studies.findings import in_order as in_order
from nnrmt.studies.findings import own_keys as own_keys
