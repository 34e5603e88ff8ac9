"""Options: their kinds, the engine's own, other tools' spellings, and flags."""
