"""How the compiler explains itself. Stages call `events`, `logs` and `counters`, which also fill any open `journal`.

`listings` and `page` render a journal for `explain`.
"""
