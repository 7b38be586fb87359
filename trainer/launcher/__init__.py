"""The launcher: the process that the user starts, which starts and supervises the ranks.

It never imports the user's code, and imports torch only if the job has several launchers.
"""
