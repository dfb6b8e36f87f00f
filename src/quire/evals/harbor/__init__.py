"""The adapter for Harbor, which runs public benchmarks. Only `agent` imports Harbor."""
