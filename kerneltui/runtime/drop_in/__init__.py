"""The exported ModelNew. It runs in the user's process, and reads the manifest of the package that holds it.

ModelNew is the reference. A call runs the kernel only if the module, its inputs and torch's state are all as the judge
saw them, the values of tensors aside. Anything else, foreseen or not, runs the reference's forward and is counted.

    sources      the manifest, the problem, the candidate and its library
    description  all that a module consists of, and `expected` what that is held to
    shapes       what was verified: a description and a call for each shape
    ranged       which calls the ranges stand for; `points` proposes sizes, and `formulas` makes a new one cheap
    admission    whether a call is one of those; `autocast` says whether the user's changes anything
    instance     the candidate, on the user's weights; `turns` keeps its calls from overlapping
    eager        a plain call; `shortcuts` makes the next one cheap, and `frozen` sees a change of weights
    training     the candidate of a --backward search, in the user's autograd graph: `direct`, or by a `tape`
    traced       a call under torch.compile or torch.export, with `operators`, `dynamic` and `traced_training`
    model        the class; `module` and `kernelbench` are the entry points of the two exports

kerneltui never imports this package. KernelBench's static checker refuses exception handlers and threads, so the files
that its export holds use `suppress` and start no thread.
"""
