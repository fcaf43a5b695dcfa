"""fuser against its peers: `python -m fuser bench`.

`rows` names the contests, `runner` has each checked and timed, and `table` and `chart` show the
`results`.
"""
