"""Published models: their cards, graph signatures, promotion and backfill."""
