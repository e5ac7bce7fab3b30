"""Where a run's time went: as ThroughputCallback records it, and in words."""

from dataclasses import dataclass, fields
from typing import Any

OWNER = "throughput"  # the key of the record in a checkpoint


@dataclass
class TimeSpent:
    """Seconds on the main process, except that `data` is the longest wait of any process."""

    total: float = 0.0
    compute: float = 0.0
    data: float = 0.0
    evaluation: float = 0.0
    train_sample: float = 0.0
    saving: float = 0.0
    real_tokens: float = 0.0
    all_tokens: float = 0.0
    peak_memory_gib: float = 0.0
    advice: str = ""

    @classmethod
    def from_record(cls, record: Any) -> "TimeSpent":
        """Take what is of the right kind, since the record comes from a file."""
        given = record if isinstance(record, dict) else {}
        spent = cls(advice=str(given.get("advice") or ""))
        for name in (field.name for field in fields(cls) if field.name != "advice"):
            if isinstance(value := given.get(name), int | float) and 0 <= value < 1e30:
                setattr(spent, name, value)
        return spent

    def parts(self) -> dict[str, float]:
        """Return the share of the time that each kind of work took."""
        seconds = {
            "training steps": self.compute,
            "waiting for data": self.data,
            "evaluation": self.evaluation,
            "training sample": self.train_sample,
            "checkpoints": self.saving,
        }
        seconds["other work"] = max(self.total - sum(seconds.values()), 0)
        whole = sum(seconds.values())
        return {name: part / whole for name, part in seconds.items() if part > 0}

    @property
    def padding_share(self) -> float:
        return 1 - self.real_tokens / self.all_tokens if self.all_tokens else 0.0

    def rates(self) -> list[str]:
        rates = []
        if self.all_tokens and self.compute:
            rates.append(f"{self.real_tokens / (self.compute + self.data):,.0f} real tokens/s")
            rates.append(f"{self.padding_share:.0%} padding")
        if self.peak_memory_gib:
            rates.append(f"peak memory {self.peak_memory_gib:.1f} GiB")
        return rates


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60:,} h {minutes % 60} min"
