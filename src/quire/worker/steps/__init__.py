"""Job steps: a scheduler's launcher, such as `srun`, inside a confined command.

The command cannot reach the scheduler. Its launcher is a client (`relay`) of a broker in the worker
(`broker`), which checks the call and runs the real launcher. At the first call, the broker starts a
task host on each node (`worker/task_host.py`), which builds the command's sandbox there. What the
launcher starts is again a client, which has the host run the task inside that sandbox. So the tasks
of a node share one sandbox, and each costs only a small process more.
"""
