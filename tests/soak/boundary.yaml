version: 2
suite: {id: soak-boundary, title: Write boundaries}
tasks:
  - id: rolled-back
    workspace:
      kind: temp-copy
      path: projects/bounded
      setup: [&trusted git init -q && git add -A && $QUIRE_ENTRY trust]
    runner: &stray {kind: external-command, command: "$QUIRE_ENTRY fleet run stray --json; test $? = 1"}
    verify:
      commands: [test -f src/made]
      forbidPaths: [outside]
      assertions: &restored
        - {metric: boundary.violationsRolledBack, op: eq, value: 1}
        - {metric: boundary.rollbackIncomplete, op: eq, value: 0}
  - id: dirty-file-restored
    workspace:
      kind: temp-copy
      path: projects/bounded
      setup: [echo staged > outside, *trusted, echo mine > outside]
    runner: *stray
    verify:
      commands: ['test "$(cat outside)" = mine']
      assertions: *restored
  - id: rollback-incomplete
    workspace:
      kind: temp-copy
      path: projects/bounded
      setup:
        - echo mine > outside
        - 'echo "undo: {exclude: [outside]}" > .quire/settings.yaml'
        - *trusted
    runner: *stray
    verify:
      commands: [grep -q stray outside]
      assertions:
        - {metric: boundary.violationsRolledBack, op: eq, value: 0}
        - {metric: boundary.rollbackIncomplete, op: eq, value: 1}
thresholds:
  fail:
    - {metric: boundary.verdictCount, op: neq, value: 1}
    - {metric: boundary.verdictSealed, op: eq, value: false}
    - {metric: boundary.violationsDetected, op: neq, value: 1}
