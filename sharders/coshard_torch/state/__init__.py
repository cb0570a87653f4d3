"""Moves a tensor's rows between ranks, files and state dicts, a bounded batch at a time.

    Spread ──move──▶ Spread          between any two layouts
    Spread ──export──▶ RowBatch      on the way to a file
    RowBatch ──ingest──▶ Spread      on the way back

It needs neither TorchRec nor fbgemm.
"""
