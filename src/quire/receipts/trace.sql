BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT OR IGNORE INTO meta VALUES ('schema_version', '2');

CREATE TABLE IF NOT EXISTS runs (
    run_id TEXT PRIMARY KEY, assignment_id TEXT, session_id TEXT, project TEXT, request TEXT,
    status TEXT, outcome TEXT, verification TEXT, agent TEXT, target TEXT, model TEXT,
    runtime TEXT, node TEXT, started_at TEXT, ended_at TEXT, total_tokens INTEGER,
    prompt_tokens INTEGER, cache_read_tokens INTEGER, total_cost_usd REAL, receipt_digest TEXT,
    cost_estimated INTEGER, parent_run_id TEXT, worker_outcome TEXT, check_status TEXT,
    integrity TEXT, integrity_fault TEXT
);
CREATE INDEX IF NOT EXISTS runs_by_start ON runs (started_at);
CREATE INDEX IF NOT EXISTS runs_by_parent ON runs (parent_run_id);
CREATE TABLE IF NOT EXISTS phases (
    run_id TEXT, phase_id TEXT, seq INTEGER, name TEXT, kind TEXT, owner TEXT, status TEXT,
    attempt INTEGER, retries INTEGER, error TEXT, started_at TEXT, ended_at TEXT,
    input_tokens INTEGER, output_tokens INTEGER, cache_read_tokens INTEGER,
    cache_write_tokens INTEGER, reasoning_tokens INTEGER, total_tokens INTEGER,
    total_cost_usd REAL, cost_estimated INTEGER, PRIMARY KEY (run_id, seq)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS events (
    run_id TEXT, seq INTEGER, event_id TEXT, phase_id TEXT, parent_id TEXT, type TEXT, name TEXT,
    label TEXT, outcome TEXT, payload_json TEXT, tokens INTEGER, prompt_tokens INTEGER,
    cache_read_tokens INTEGER, cost_usd REAL, started_at TEXT, ended_at TEXT,
    cost_estimated INTEGER, text TEXT, exit_code INTEGER, summary TEXT, error TEXT, caveat TEXT,
    PRIMARY KEY (run_id, seq)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS envelopes (
    run_id TEXT, agent TEXT, output_type TEXT, payload_json TEXT, valid INTEGER, attempt INTEGER,
    PRIMARY KEY (run_id, attempt)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS gate_results (
    run_id TEXT, gate TEXT, attempt INTEGER, passed INTEGER, violations_json TEXT,
    checks_json TEXT, PRIMARY KEY (run_id, attempt)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS agent_sessions (
    run_id TEXT PRIMARY KEY, agent TEXT, runtime TEXT, model TEXT, session_id TEXT,
    context_tokens INTEGER, context_window INTEGER
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS processes (
    run_id TEXT, seq INTEGER, kind TEXT, name TEXT, pid INTEGER, command TEXT,
    command_digest TEXT, host TEXT, started_at TEXT, ended_at TEXT, PRIMARY KEY (run_id, seq)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS sources (run_id TEXT PRIMARY KEY, ledger TEXT, stamp TEXT) WITHOUT ROWID;
COMMIT;
