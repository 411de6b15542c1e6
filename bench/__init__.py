"""Benchmarks of jaxkern against other libraries. Run them with `python -m bench`.

`suites/` lists the cases and their targets. `workloads/` holds the inputs, timed calls and float64
references, and `baselines/` the Gram computations of other libraries. `runner` starts one `worker`
process per implementation, with a temporary executable cache, and `report` and `overview` write
the results.
"""
