from tests.helpers.reference_cases import use_large_graph_code_paths  # noqa: F401
