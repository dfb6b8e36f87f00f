"""Reports on past work: transcripts, exports, evidence bundles, usage and the trace's pages."""
