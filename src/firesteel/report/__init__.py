"""How the compiler explains itself. Stages call `events`, `logs` and `counters`, which also fill any open `journal`.

`summary` and `page` render a journal for `explain`.
"""
