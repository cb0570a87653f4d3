"""Making plans: each table's candidates as a problem for the search, afresh or from an old plan."""
