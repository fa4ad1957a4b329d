"""One save or resume of objects, by name."""

import allstep


def save(group, folder, **objects):
    with allstep.Checkpoints(group, folder) as checkpoints:
        for name, state in objects.items():
            checkpoints.track(name, state)
        checkpoints.save(1)


def resume(group, folder, **objects):
    checkpoints = allstep.Checkpoints(group, folder)
    for name, state in objects.items():
        checkpoints.track(name, state)
    assert checkpoints.resume() == 1


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]
