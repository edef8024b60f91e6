"""What every report shares: tables, figures, pages and the wording of numbers."""
