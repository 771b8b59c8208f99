"""What a kernel's compiled code must show on sm_90 if it is to be fast. Counts can prove it slow, not fast."""

import math

POOLING = ("masked_max_pool", "masked_avg_pool", "masked_max_avg_pool", "attention_pool", "segment_pool")
CEILINGS = ("divisions", "instructions for 16 bytes", "exchanges", "integer for each float", "spills in the loop")


def main_loops(row):
    """The loops that do a kernel's work, or all of its code where the compiler has unrolled them."""

    def work(code):
        return code["multiply_adds"] if row["products"] else code["float"] + code["bytes"]

    most = max(map(work, row["loops"]), default=0)
    if most <= work(row["whole"]) / 16:
        return [row["whole"]]
    return [loop for loop in row["loops"] if work(loop) > (0 if row["products"] else most / 2)]


def counts(row):
    """For each threshold that applies to a launch: its count in the worst of the main loops, and the threshold."""
    loops = main_loops(row)
    found = {
        "bits": (min(loop["widest"] for loop in loops), 8 * math.gcd(row["row_bytes"], 16)),
        "divisions": (row["long_divisions"], 0),
        "spills in the loop": (max(loop["spill"] for loop in loops), 0),
    }
    if row["op"] in POOLING:
        found["exchanges"] = max(loop["shuffle"] + loop["barrier"] for loop in loops), 0
        if row["D"] == 768:
            most = max(16 * loop["instructions"] / loop["bytes"] for loop in loops)
            found["instructions for 16 bytes"] = most, 40 if row["dtype"] == "float32" else 80
    elif row["products"]:
        least = min(loop["multiply_adds"] / loop["instructions"] for loop in loops)
        found["multiply-adds"] = least, 400 if row["D"] == 768 else 200
        found["cp.async"] = min(loop["async_load"] for loop in loops), 1
    else:
        found["float share"] = min(loop["float"] / loop["instructions"] for loop in loops), 0.7
        found["integer for each float"] = max(round(loop["integer"] / max(loop["float"], 1), 2) for loop in loops), 0.15
        found["warps"] = row["warps"], 16
    return found


def meets(name, count, threshold):
    return count <= threshold if name in CEILINGS else count >= threshold


def misses(row):
    return {name: count for name, (count, threshold) in counts(row).items() if not meets(name, count, threshold)}
