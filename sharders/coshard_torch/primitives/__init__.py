"""The few operations that a step is made of, each with a reference in plain torch that runs on any device.

    reader                                holder                          reader
    route ─ header ─▶ pack ─ ids ─▶ unpack ─▶ look_up ─ vectors ─▶ assemble ─▶ output
                                              update ◀─ gradients ─ scatter ◀─ its gradient

For replicated tiles, `update` comes in two halves, `sum_gradients` and `apply`, with an all-reduce between.
For dynamic tiles, `resolve` and `renew` come before `look_up`, and turn raw ids into rows.
`mark` follows `update` in a job that saves incrementally.
The primitives know nothing of ranks or of TorchRec: `coshard.schedule.records` tells them what to do.
"""
