"""Models that are served by a scheduler's job: a target with `serve`.

| Module | Is |
|---|---|
| `model` | The `Model` that sessions get, which reconnects when its job or its tunnel ends |
| `job` | Submitting, finding and waiting for the job |
| `launches` | The stored record of each target's latest job |
| `tunnel` | This machine's end of the connection to the job |
| `gateway` | The program that the job runs, and the other end |
"""
