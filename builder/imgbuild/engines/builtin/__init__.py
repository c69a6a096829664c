"""The built-in engine, which needs no daemon, no root and no subordinate ids. Start reading at `engine.py`."""
