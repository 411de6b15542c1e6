"""Quadratic programs with box bounds and linear equality constraints.

A solve passes through these steps:

1. `api.solve_qp`, or an SVM fit, validates its input and builds a batch of `problem.QPProblem`.
2. `scaling.solve_rescaled` makes the tolerance relative if the gradient's scale is extreme.
3. `implicit_differentiation.solve_with_implicit_gradients` attaches the derivatives.
4. `solver_selection.run_qp_solver` calls `select_qp_solver`, runs that solver with
   `run_solver_batch`, and evaluates the optimality conditions with `kkt.build_solution`.
5. The solvers in `decomposition` and `full_problem_solvers` repeatedly pass a subproblem to
   `smo.minimize_subproblem` or `projected_gradient.minimize_subproblem`.

On a CPU, an eager step 4 usually calls `host.batch.solve_on_host` instead of a compiled solver.
"""
