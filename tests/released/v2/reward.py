def checksum(completion_ids, api_key="", **kwargs):
    return [sum(ids) % 7 / 7 for ids in completion_ids]
