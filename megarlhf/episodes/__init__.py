"""Episodes: what happens between the model's turns, when `rollout.tools` or `rollout.env` is set.

The rollout engine pauses a sequence at the end of each turn (rollout/turns.py). The turn then goes down through these,
and the tokens of the reply come back up:

    runner.py         `EpisodeRunner`, which a run builds before any weights load, and which starts each rollout
    responder.py      one rollout's episodes, as coroutines in a thread beside the engine
    player.py         one episode: it parses the turn, calls the tools or the environment, and encodes their replies
    tool_parsers.py   from a turn's text to its calls; call_formats.py reads the built-in formats, with call_json.py
                      and call_python.py
    between_turns.py  from replies to the chat template's tokens; reply_text.py keeps their text from being markup
    workers.py        an episode's processes as the rank sees them, through worker_handles.py and worker_protocol.py

These run in other processes, and do not import PyTorch:

    fork_server.py    imports the user's files once (tools.py, environment.py), and forks each worker
    worker.py         makes one episode's calls; tool_results.py writes what the model sees of each

metrics.py counts what the finished episodes did.
"""
