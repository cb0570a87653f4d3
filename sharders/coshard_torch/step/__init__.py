"""Runs one step of a routing table, in named stages. It does not know which back end does the work.

    Engine.send_counts ─▶ wait_for_counts ─▶ wait_for_ids ─▶ ReceivedIds
                          (the host waits here)
    Engine.look_up ─▶ OutputExchange.finish_forward ─▶ start_backward ─▶ finish_backward

Every rank makes the same collectives, even one that holds nothing or has an empty batch.
"""
