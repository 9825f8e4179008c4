from dataclasses import fields

from conf_train import Config
from grpokit.config.reading import recipe_classes
from grpokit.config.recipe_keys import RecipeKeys


def test_each_key_that_the_library_reads_belongs_to_some_recipes_and_not_to_all():
    classes = recipe_classes(Config).values()
    for field in fields(RecipeKeys):
        assert {field.name in cls.model_fields for cls in classes} == {True, False}, field.name
