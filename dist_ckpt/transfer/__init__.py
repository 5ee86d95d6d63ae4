"""Moving live state to and from storage: who writes what, snapshots, and the gloo group."""
