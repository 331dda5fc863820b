"""One server as several processes: a supervisor, a core for each device, and front ends."""
