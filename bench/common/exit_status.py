"""The outcomes of expectations, and the command's exit statuses and error prefix."""

USER_ERROR_STATUS, INTERRUPTED_STATUS = 2, 130
PASS, INCONCLUSIVE, UNRELIABLE, FAIL = "pass", "too few samples", "unreliable gradient", "fail"
EXPECTATION_STATUSES = {FAIL: 3, UNRELIABLE: 4, INCONCLUSIVE: 4, PASS: 0}  # From worst to best.
ERROR_PREFIX = "spillover: "
