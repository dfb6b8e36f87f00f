version: 1
commands:
  stray: {argv: [sh, -c, 'echo kept > src/made; echo stray > outside']}
