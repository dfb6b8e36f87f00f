"""What people read about past work: exports, bundles, usage and the trace's pages."""
