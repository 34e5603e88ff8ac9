"""A model on several ranks. Each rank is a worker process, and the caller's own process only directs them.

So any rank can be ended and restarted, whatever it is stuck in. Start reading at ``group.py`` and ``rank.py``.
"""
