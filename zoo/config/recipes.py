"""The built-in recipes: configs/ in a checkout, zoo/config/recipe_files/ in an installed wheel."""

from pathlib import Path

from zoo.errors import ZooError
from zoo.utils.formatting import format_suggestion

_INSTALLED_DIRECTORY = Path(__file__).parent / "recipe_files"
RECIPE_DIRECTORY = _INSTALLED_DIRECTORY if _INSTALLED_DIRECTORY.is_dir() else Path(__file__).parents[2] / "configs"


def read_recipe_summaries() -> dict[str, str]:
    """Return each recipe's summary, which is the first line of its file, by name."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for path in sorted(RECIPE_DIRECTORY.glob("*.yaml"))
    }


def find_config_file(name: str) -> Path:
    """Return the file `name` if it exists, and otherwise the recipe that `vit` or `configs/vit.yaml` names."""
    if Path(name).is_file():
        return Path(name)
    recipes = read_recipe_summaries()
    for recipe in recipes:
        if name in (recipe, f"configs/{recipe}.yaml"):
            return RECIPE_DIRECTORY / f"{recipe}.yaml"
    raise ZooError(
        f"`config={name}` is neither a file nor a recipe.{format_suggestion(name, recipes)}\n"
        f"The recipes are {', '.join(recipes)}."
    )
