"""The real models that the tests download, as ktconvert names them."""

# This one follows its branch, so that the tests take the way that most users do.
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# This one is pinned, since a mirror of the hub can name a newer commit than it holds.
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


def name_and_revision(model: str) -> tuple[str, str]:
    name, _, revision = model.partition("@")
    return name, revision or "main"
