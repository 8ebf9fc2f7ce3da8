import random

WORDS = """the a river market engineer built opened crossed bridge city old new winter morning letter wrote found under
over garden ship captain doctor village mountain road because although quietly train station paper music king""".split()


def prompts(count, seed=0):
    """Each word is one token of GPT-2. Half of the prompts begin with one of four long prefixes."""
    draw = random.Random(seed)

    def words(least, most):
        return " " + " ".join(draw.choices(WORDS, k=draw.randint(least, most)))

    prefixes = [words(64, 130) for _ in range(4)]
    return [draw.choice(prefixes) + words(1, 40) if index % 2 else words(2, 150) for index in range(count)]
