"""Files of requests, run so that no finished result is lost: ``abreast generate`` and ``abreast run-batch``."""
