def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
