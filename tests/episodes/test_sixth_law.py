from hypothesis import settings

from support.episode_machine import check_episodes


def test_the_law_holds_whatever_happens(folder, own_store):
    check_episodes(folder, own_store, lambda text: f"{text}<|im_end|>", settings().max_examples // 5)
