from hypothesis import settings

from support.episode_machine import check_episodes


def test_the_law_holds_whatever_happens(folder, tmp_path):
    check_episodes(folder, tmp_path / "store", lambda text: f"{text}<|im_end|>", settings().max_examples // 5)
