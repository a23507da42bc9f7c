"""`infer_events`: from related tables to a declaration of features over time.

| Step | File |
|---|---|
| Check the arguments, and find which keys lead to which table | `inputs.py` |
| Draw some rows, and the events that they need | `sampling.py` |
| Tell amounts from categories, ids and times | `roles.py` |
| Refuse a label of unknown timing, and leave out what holds the future | `leaks.py` |
| List the entries worth trying, with windows from the gaps between events | `candidates.py` |
| Compute their columns on the sample, and cut each into bins | `bins.py` |
| Boost trees on the earlier rows, and keep the columns that the later rows need | `trees.py`, `selection.py` |
| Write those as entries, with their reasons | `proposal.py` |
"""
