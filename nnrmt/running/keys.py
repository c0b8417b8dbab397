from nnrmt.running.api import request_of as request_of
